from .dropout import draws as draws
