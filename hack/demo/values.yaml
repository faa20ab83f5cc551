# The demo and the end-to-end tests install the chart with these values. The simulated machine's files are in
# /run/gpusim, and are also mounted where the GPU Operator puts a driver, so the plugin finds the driver by itself.
image:
  repository: localhost/gpuward:dev
kubeletPlugin:
  containers:
    gpus:
      env:
        - {name: SYSFS_ROOT, value: /host-root/run/gpusim/sys}
        - {name: PROCFS_ROOT, value: /host-root/run/gpusim/proc}
        - {name: KMSG_PATH, value: /host-root/run/gpusim/dev/kmsg}
