targets!(quickmatch_abi {
    "frame_to_host" => frame_to_host, frame_to_host_samples;
    "frame_to_guest" => frame_to_guest, frame_to_guest_samples;
    "rings" => rings, rings_samples;
    "device_command" => device_command, device_command_samples;
    "shm_connection" => shm_connection, shm_connection_samples;
});
