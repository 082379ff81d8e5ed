//! Workloads, baselines and reports.
