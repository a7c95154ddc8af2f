from hypothesis import HealthCheck, settings

# Seeded, and with no deadline: a property test must not depend on luck or on the machine's load.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
