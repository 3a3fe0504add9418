class Bytes:
    max_new_tokens = 3

    def reset(self, *, seed):
        self._is_easy = seed % 3 == 0
        return str(seed % 10), {}

    def step(self, reply):
        return "", float(self._is_easy or sum(reply.encode()) % 2), True, False, {}
