// libcuda.so: a real ELF library for ldconfig and the CDI hooks to find. It computes nothing.
enum { CUDA_ERROR_NO_DEVICE = 100 };

int cuInit(unsigned flags) {
	(void)flags;
	return CUDA_ERROR_NO_DEVICE;
}
