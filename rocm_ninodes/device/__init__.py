"""What torch and the system do on a device: flags, BLAS libraries, memory, meters and child processes."""
