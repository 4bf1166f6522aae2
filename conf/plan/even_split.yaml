name: even_split
