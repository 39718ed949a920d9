"""What the commands of sweeps/ share. Nothing here is a command."""
