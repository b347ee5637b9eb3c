"""Go on after a hang, a crash or an interrupt."""
