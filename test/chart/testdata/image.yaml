image:
  repository: example.com:5000/gpuward
