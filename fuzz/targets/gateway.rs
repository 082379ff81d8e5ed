targets!(quickmatch_gateway {
    "flows" => flows, flows_samples;
    "link_frames" => link_frames, link_frames_samples;
    "link_segments" => link_segments, link_segments_samples;
    "wire_frame" => wire_frame, wire_frame_samples;
    "wire_segments" => wire_segments, wire_segments_samples;
    "byway_memory" => byway_memory, byway_memory_samples;
    "tunnel_head" => tunnel_head, tunnel_head_samples;
    "tunnel" => tunnel, tunnel_samples;
});
