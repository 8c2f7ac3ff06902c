from .store import load_run as load_run
