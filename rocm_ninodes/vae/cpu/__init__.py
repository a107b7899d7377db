"""All of the engine that serves only a CPU. A reader who follows the path of a GPU can skip this folder."""
