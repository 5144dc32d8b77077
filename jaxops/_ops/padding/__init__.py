"""`pad`: its arguments, its borders, and a formulation of them for each platform."""
