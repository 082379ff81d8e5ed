targets!(quickmatch_vmm {
    "function_state" => function_state, function_state_samples;
    "vmm_http" => http, http_samples;
    "vmm_kernel" => kernel, kernel_samples;
    "mmds" => mmds, mmds_samples;
    "vmm_rings" => rings, rings_samples;
    "virtio_chains" => virtio_chains, virtio_chains_samples;
    "virtio_state" => virtio_state, virtio_state_samples;
    "vm_snapshot" => vm_snapshot, vm_snapshot_samples;
    "vsock" => vsock, vsock_samples;
});
