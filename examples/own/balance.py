"""An expert of your own: one observation in, one action out."""


def act(observation):
    position, velocity, angle, spin = observation
    return int(0.1 * position + 0.5 * velocity + 10 * angle + 2 * spin > 0)
