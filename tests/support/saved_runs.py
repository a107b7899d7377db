"""Runs that can be stopped at a known step, and a second server on the same user folder that can be killed."""

from contextlib import contextmanager

from switch_server import CLIP, SAVER, changed, fresh, serve_with_another_pack, wait_until

from rocm_ninodes.workflows.building import node

RESUME = "/rocm-ninodes/resume"


def slow_clip(gate="", seconds=0.0, steps=6):
    """A new one each time. While the file `gate` exists, it waits in its third step."""
    slow = node("TheirSlow", model=["1", 0], seconds=seconds, gate=str(gate))
    return (
        changed(fresh(CLIP), "5", model=["slow", 0], steps=steps, sampler_name="dpmpp_2m_sde") | SAVER | {"slow": slow}
    )


def saved(server):
    return server.call(RESUME)["runs"]


def files(server):
    return [path for path in (server.folder / "user" / "__rocm_ninodes" / "resume").rglob("*") if path.is_file()]


def wait_for_record(server, *words):
    """Until a run's record on the disk has all these words."""

    def is_written():
        try:
            texts = [
                path.read_text() for path in files(server) if path.parent.name == "runs" and path.suffix == ".json"
            ]
        except FileNotFoundError:
            return False
        return any(all(word in text for word in words) for text in texts)

    wait_until(is_written)


def cancel_at_the_gate(server, workflow, **request):
    job = server.call("/prompt", {"prompt": workflow, **request})["prompt_id"]
    wait_for_record(server, '"step": 2', '"interrupted"')
    server.call("/interrupt", {})
    assert "execution_interrupted" in server.wait(job)["events"]


@contextmanager
def doomed_server(survivor):
    """It saves every run into the survivor's folder, and is killed as the block ends."""
    user = str(survivor.folder / "user")
    with serve_with_another_pack("--user-directory", user, ROCM_NINODES_RESUME_AFTER="0") as server:
        yield server
        server.process.kill()
        server.process.wait()
