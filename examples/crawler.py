"""A robot learns to crawl any way. Run `python -m examples.crawler`; it writes crawler.png.

It has a torso and four legs, which are rigid bodies with motors in their ball joints. A PyTorch
network drives the motors in a batch of scenes, each with a heading of its own. Autograd passes
through the network, the joints and the contacts with the ground.
"""

import numpy as np
import torch
from matplotlib.figure import Figure
from tqdm import trange

import undertow as ut
import undertow.torch

SCENES, DECISIONS, SUBSTEPS, DT, BEAT = 16, 40, 25, 0.002, 10.0
HIP, HALF_LEG, INERTIA, GROUND = 0.2, 0.25, 0.05, 1000.0  # Every body has a mass of 1.
JOINT, MOTOR = (2000.0, 10.0), (25.0, 1.0)  # These are stiffness and damping.
OUTWARDS = tuple(ut.vec(x, y, 0.0) for x, y in ((1.0, 0.0), (0.0, 1.0), (-1.0, 0.0), (0.0, -1.0)))


@ut.struct
class Body:
    pose: ut.transform
    velocity: ut.vec3
    spin: ut.vec3

    def at(self, offset):
        """Returns the arm from the centre to a point of the body, and that point's velocity."""
        arm = self.pose.vector(offset)
        return arm, self.velocity + ut.cross(self.spin, arm)

    def push(self, force, arm):
        self.velocity += DT * force
        self.spin += DT / INERTIA * ut.cross(arm, force)

    def advance(self, foot):
        """Applies gravity, and the ground's push and friction at `foot`, and moves the body."""
        arm, v = self.at(foot)
        depth = max(-(self.pose.p + arm).z, 0)
        support = GROUND * depth * max(1 - v.z, 0)
        slip = v * ut.rsqrt(v.x**2 + v.y**2 + 0.04)
        self.push(support * ut.vec(-slip.x, -slip.y, 1), arm)
        self.velocity.z -= DT * 9.8
        turn = ut.quat.exp(DT * self.spin)
        self.pose = ut.transform(self.pose.p + DT * self.velocity, turn * self.pose.q)


@ut.func
def join(torso, leg, outwards, target):
    """Holds the leg at the hip, and turns it towards the rotation vector `target`."""
    (hip, hip_v), (end, end_v) = torso.at(HIP * outwards), leg.at(-HALF_LEG * outwards)
    force = JOINT[0] * (torso.pose.p + hip - leg.pose.p - end) + JOINT[1] * (hip_v - end_v)
    error = (torso.pose.q * ut.quat.exp(target) * leg.pose.q.inverse()).log()
    torque = MOTOR[0] * error + MOTOR[1] * (torso.spin - leg.spin)
    leg.push(force, end)
    torso.push(-force, hip)
    leg.spin += DT / INERTIA * torque
    torso.spin -= DT / INERTIA * torque


@ut.kernel
def simulate(bodies: ut.Array[Body], targets: ut.Array[ut.vec3], outwards: ut.Array[ut.vec3]):
    for scene in ut.parallel(len(bodies)):
        torso = bodies[scene, 0]
        for _ in range(SUBSTEPS):
            for k in range(len(outwards)):
                leg = bodies[scene, k + 1]
                join(torso, leg, outwards[k], targets[scene, k])
                leg.advance(HALF_LEG * outwards[k])
                bodies[scene, k + 1] = leg
            torso.advance(ut.vec(0.0, 0.0, 0.0))
        bodies[scene, 0] = torso


@ut.torch.wrap
def advance(bodies, targets):
    simulate(bodies, targets, np.float32(OUTWARDS))
    return bodies


def make_policy():
    layers = torch.nn.Linear(7, 64), torch.nn.Tanh(), torch.nn.Linear(64, 12), torch.nn.Tanh()
    return torch.nn.Sequential(*layers)


def crawl(policy, scenes=SCENES, decisions=DECISIONS):
    """Returns how far the robots get along their headings, and their bodies after each decision."""
    angles = torch.arange(scenes) * 2 * torch.pi / scenes
    headings = torch.stack([angles.cos(), angles.sin()], dim=1)
    bodies, history = torch.zeros(scenes, 5, 13), []
    bodies[:, 1:, :3], bodies[..., 6] = torch.tensor(np.array(OUTWARDS)) * (HIP + HALF_LEG), 1
    for k in range(decisions):
        clock = torch.tensor([0, torch.pi / 2]).add(BEAT * DT * SUBSTEPS * k).sin()
        senses = torch.cat([2 * headings, 2 * clock.expand(scenes, 2), bodies[:, 0, 3:6]], dim=1)
        history.append(bodies := advance(bodies, 0.4 * policy(senses).reshape(scenes, 4, 3)))
    return (bodies[:, 0, :2] * headings).sum(dim=1).mean(), torch.stack(history).detach().numpy()


def train(policy, steps=100, **sizes):
    """Trains the policy, and returns the distance before each step."""
    optimiser, distances = torch.optim.Adam(policy.parameters(), lr=0.004), []
    for _ in trange(steps):
        distance, _ = crawl(policy, **sizes)
        optimiser.zero_grad()
        (-distance).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimiser.step()
        distances.append(distance.item())
    return distances


def main():
    torch.manual_seed(0)
    distances = train(policy := make_policy())
    history = crawl(policy)[1][..., :3]
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    above, curve = figure.subplots(1, 2)
    for k in range(SCENES):
        (trail,) = above.plot(*history[:, k, 0, :2].T, linewidth=0.7)
        for leg in history[-1, k, 1:]:
            above.plot(*np.c_[history[-1, k, 0], leg][:2], color=trail.get_color(), linewidth=2.5)
    above.set(title="two seconds in each scene", aspect="equal")
    curve.plot(distances)
    curve.set(title="distance along the heading", xlabel="step")
    figure.savefig("crawler.png", dpi=90)
    print(f"distance {distances[0]:.3g} -> {distances[-1]:.3g}; wrote crawler.png")


if __name__ == "__main__":
    main()
