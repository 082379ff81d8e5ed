// Both drivers include this, and define the macro. A row has a target's name; the function in its crate's
// module `fuzz` that parses some bytes; the one that gives samples; and how many seeded cases it has
// time for.
//
// A target panics if the result breaks a promise. It gives `Some` if the input was accepted and reached
// its checks, which for a state machine means that bytes were delivered or a reply came. Each sample
// must be accepted, unless the row says that the last few must be `refused`.
targets! {
    frame_to_host: quickmatch_abi::{frame_to_host, frame_to_host_samples}, 500;
    frame_to_guest: quickmatch_abi::{frame_to_guest, frame_to_guest_samples}, 500;
    rings: quickmatch_abi::{rings, rings_samples}, 500;
    device_command: quickmatch_abi::{device_command, device_command_samples}, 500;
    shm_connection: quickmatch_abi::{shm_connection, shm_connection_samples}, 500;
    channel: quickmatch_api_server::{channel, channel_samples}, 500;
    url_reply: quickmatch_api_server::{url_reply, url_reply_samples}, 500;
    node_message: quickmatch_api_server::{node_message, node_message_samples}, 500;
    signature: quickmatch_api_server::{signature, signature_samples}, 500;
    function_request: quickmatch_api_server::{function_request, function_request_samples}, 500;
    bundle: quickmatch_api_server::{bundle, bundle_samples}, 500;
    template_details: quickmatch_api_server::{template_details, template_details_samples}, 500;
    flows: quickmatch_gateway::{flows, flows_samples}, 100;
    link_frames: quickmatch_gateway::{link_frames, link_frames_samples}, 500;
    link_segments: quickmatch_gateway::{link_segments, link_segments_samples}, 100;
    wire_frame: quickmatch_gateway::{wire_frame, wire_frame_samples}, 500;
    wire_segments: quickmatch_gateway::{wire_segments, wire_segments_samples}, 100;
    byway_memory: quickmatch_gateway::{byway_memory, byway_memory_samples}, 500;
    tunnel_head: quickmatch_gateway::{tunnel_head, tunnel_head_samples}, 500;
    tunnel: quickmatch_gateway::{tunnel, tunnel_samples}, 100, refused: 1;
    zip_archive: quickmatch_image::{zip_archive, zip_archive_samples}, 500;
    zip_entries: quickmatch_image::{zip_entries, zip_entries_samples}, 100;
    tar_layers: quickmatch_image::{tar_layers, tar_layers_samples}, 500;
    image_documents: quickmatch_image::{image_documents, image_documents_samples}, 500;
    image_reference: quickmatch_image::{image_reference, image_reference_samples}, 500;
    registry_challenge: quickmatch_image::{registry_challenge, registry_challenge_samples}, 500;
    runtime_records: quickmatch_image::{runtime_records, runtime_records_samples}, 500;
    ivshmem_line: quickmatch_ivshmem_device::{ivshmem_line, ivshmem_line_samples}, 500;
    elf: quickmatch_libos::{elf, elf_samples}, 100;
    guest_erofs: quickmatch_libos::{guest_erofs, guest_erofs_samples}, 500;
    runtime_api: quickmatch_libos::{runtime_api, runtime_api_samples}, 100;
    netlink: quickmatch_libos::{netlink, netlink_samples}, 500, refused: 1;
    socket_address: quickmatch_libos::{socket_address, socket_address_samples}, 500;
    guest_dns: quickmatch_libos::{guest_dns, guest_dns_samples}, 500;
    shm_socket: quickmatch_libos::{shm_socket, shm_socket_samples}, 100;
    template_contents: quickmatch_mmtemplate::{contents, contents_samples}, 500;
    template_layouts: quickmatch_mmtemplate::{layouts, layouts_samples}, 500;
    template_working_sets: quickmatch_mmtemplate::{working_sets, working_sets_samples}, 500;
    firewall_rule: quickmatch_network_functions::{firewall_rule, firewall_rule_samples}, 500;
    scanner_patterns: quickmatch_network_functions::{scanner_patterns, scanner_patterns_samples}, 500;
    scanner_stream: quickmatch_network_functions::{scanner_stream, scanner_stream_samples}, 500;
    cipher_stream: quickmatch_network_functions::{cipher_stream, cipher_stream_samples}, 500;
    control_request: quickmatch_protocol::{control_request, control_request_samples}, 500;
    control_report: quickmatch_protocol::{control_report, control_report_samples}, 500;
    greeting: quickmatch_protocol::{greeting, greeting_samples}, 500;
    template_manifest: quickmatch_snapshotd::{manifest, manifest_samples}, 500;
    template_blob: quickmatch_snapshotd::{blob, blob_samples}, 100;
    disk_folder: quickmatch_snapshotd::{disk_folder, disk_folder_samples}, 500;
    cxl_head: quickmatch_snapshotd::{cxl_head, cxl_head_samples}, 500;
    cxl_catalog: quickmatch_snapshotd::{cxl_catalog, cxl_catalog_samples}, 500;
    s3_pack: quickmatch_snapshotd::{s3_pack, s3_pack_samples}, 500;
    peer_handshake: quickmatch_snapshotd::{peer_handshake, peer_handshake_samples}, 100;
    peer_calls: quickmatch_snapshotd::{peer_calls, peer_calls_samples}, 100, refused: 2;
    peer_replies: quickmatch_snapshotd::{peer_replies, peer_replies_samples}, 100, refused: 2;
    function_state: quickmatch_vmm::{function_state, function_state_samples}, 500;
    vmm_http: quickmatch_vmm::{http, http_samples}, 500;
    vmm_kernel: quickmatch_vmm::{kernel, kernel_samples}, 500;
    mmds: quickmatch_vmm::{mmds, mmds_samples}, 500;
    vmm_rings: quickmatch_vmm::{rings, rings_samples}, 500;
    virtio_chains: quickmatch_vmm::{virtio_chains, virtio_chains_samples}, 500;
    virtio_state: quickmatch_vmm::{virtio_state, virtio_state_samples}, 500;
    vm_snapshot: quickmatch_vmm::{vm_snapshot, vm_snapshot_samples}, 500;
    vsock: quickmatch_vmm::{vsock, vsock_samples}, 500;
}
