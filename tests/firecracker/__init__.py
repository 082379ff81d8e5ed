"""Cases that show the VMM to be a drop-in Firecracker."""
