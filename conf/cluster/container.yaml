# A site where jobs run in an image that has real-hpc installed. Give cluster.site.image and .binds.
defaults:
  - slurm

devices_per_node: 4
site:
  image: ???
  binds: ??? # with commas: the folders that hold the runs, the caches, the models and your Python files
wrapper: [apptainer, exec, --nv, --bind, "${cluster.site.binds}", "${cluster.site.image}"]
python: python3
