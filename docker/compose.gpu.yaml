# On top of compose.yaml. The host needs the NVIDIA Container Toolkit.
services:
  greenroom:
    shm_size: 2gb # for NCCL, when a rank has several GPUs
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
