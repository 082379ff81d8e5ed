//! Page pools and memory templates.
