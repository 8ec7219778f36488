"""What every other part uses, and which knows no kernel."""
