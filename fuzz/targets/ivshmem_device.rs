targets!(quickmatch_ivshmem_device {
    "ivshmem_line" => ivshmem_line, ivshmem_line_samples;
});
