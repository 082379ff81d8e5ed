//! A self-hosted serverless platform on microVMs.
