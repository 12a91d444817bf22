"""From dose to ultrasound, and from ultrasound back to pressure."""
