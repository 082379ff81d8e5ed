//! Messages between host processes.
