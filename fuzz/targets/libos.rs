targets!(quickmatch_libos {
    "elf" => elf, elf_samples;
    "guest_erofs" => guest_erofs, guest_erofs_samples;
    "runtime_api" => runtime_api, runtime_api_samples;
    "netlink" => netlink, netlink_samples;
    "socket_address" => socket_address, socket_address_samples;
    "guest_dns" => guest_dns, guest_dns_samples;
    "shm_socket" => shm_socket, shm_socket_samples;
});
