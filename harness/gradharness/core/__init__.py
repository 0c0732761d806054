"""Plain data and vocabulary that every layer uses. This file must import nothing."""
