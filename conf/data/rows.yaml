# Rows from data.path, or the embedded ones.
synthetic: false
