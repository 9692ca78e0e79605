- id: met-check
  name: met check
  description: Fail if a model server in this repository will not start.
  entry: met check --allow-empty
  args: [--allow-unknown, .]
  language: python
  # A server's settings may lie in several files, so the hook reads folders and not single files.
  pass_filenames: false
  files: (?i)(\.(ya?ml|json|sh|bash|sbatch|slurm|service|container|env|md)$|dockerfile)
