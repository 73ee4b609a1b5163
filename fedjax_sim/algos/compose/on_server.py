"""The server's side of federated averaging, with a hook wherever a Part may differ."""

from collections.abc import Callable
from dataclasses import replace

import optax

from fedjax_sim.algos.compose.hooks import FROZEN, Hooks, Payload, Server, merge
from fedjax_sim.algos.compose.optimizers import server_optimizer
from fedjax_sim.algos.compose.part import Local, OnServer, Part
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Aside, Uploads
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.passes import Adaptation
from fedjax_sim.core.task import Model, Params, Task
from fedjax_sim.core.trees import Scalar, Tree


class ServerHooks(Hooks):
    """The first states, the broadcast, the update, and the models that are scored."""

    def optimizer(self, context: Context) -> optax.GradientTransformation:
        part = self.owner("server_optimizer")
        if part.server_optimizer is None:
            return server_optimizer(context)
        if context.training.server_optimizer != "sgd":
            raise UsageError(f"{part.name} brings its own server optimizer: set no other.")
        return part.server_optimizer(self.context(part, context))

    def freeze(self, model: Model, context: Context) -> tuple[Params, Model, Context]:
        """The arrays that a part freezes, and the model and the context in which they are so."""
        part = self.owner("freeze")
        frozen = part.freeze(model.params, self.context(part, context)) if part.freeze else {}
        rest = Model({k: v for k, v in model.params.items() if k not in frozen}, model.buffers)
        return frozen, rest, replace(context, task=context.task.with_frozen(frozen))

    def init_server(self, model: Model, context: Context) -> Server:
        frozen, model, context = self.freeze(model, context)
        if isinstance(self.personal, str) and not any(self.subset(model, personal=True)):
            names = ", ".join([*model.params, *model.buffers])
            raise UsageError(f"The personal pattern {self.personal!r} matches none of: {names}.")
        params = self.subset(model, personal=False).params
        states = {
            p.name: p.init_server(params, self.context(p, context))
            for p in self.parts
            if p.init_server
        }
        states |= {FROZEN: frozen} if frozen else {}
        return Server(model, self.optimizer(context).init(params), states)

    def init_client(self, model: Model, context: Context) -> Payload:
        _, model, context = self.freeze(model, context)
        params = self.subset(model, personal=False).params
        states = {
            p.name: p.init_client(params, self.context(p, context))
            for p in self.parts
            if p.init_client
        }
        return Payload(self.subset(model, personal=True), states)

    def broadcast(self, server: Server, client: Client) -> Payload:
        extra = {p.name: p.broadcast(server.parts[p.name]) for p in self.parts if p.broadcast}
        if frozen := server.parts.get(FROZEN):
            extra[FROZEN] = frozen if self.owner("freeze").refreeze else Aside(frozen)
        return Payload(self.subset(server.model, personal=False), extra)

    def published(self, server: Server) -> Model:
        """The shared arrays as they are scored and saved."""
        shared, part = self.subset(server.model, personal=False), self.owner("global_params")
        if part.global_params is None:
            return shared
        return shared._replace(
            params=part.global_params(shared.params, server.parts.get(part.name))
        )

    def global_model(self, server: Server, context: Context) -> Model:
        return _with_frozen(self.published(server), server, context.task)

    def client_model(self, server: Server, client: Client) -> Model:
        model, part = merge(self.published(server), client.state.model), self.owner("client_model")
        if part.client_model:
            model = part.client_model(model, client.state.parts.get(part.name))
        return _with_frozen(model, server, client.task)

    def adaptation(self) -> Adaptation | None:
        part = self.owner("adaptation")
        if (own := part.adaptation) is None:
            return None

        def as_local(client: Client) -> Local:
            return self.local(part, replace(client, down=self.broadcast(client.down, client)), {})

        if skips := own.skips:
            own = replace(own, skips=lambda state: skips(state.parts.get(part.name)))
        return own.with_client(as_local)

    def answer(self, server: Server, surveys: Uploads, context: Context) -> Server:
        part = self.owner("poll")
        assert part.poll is not None
        state = part.poll(server.parts[part.name], surveys, self.context(part, context))
        return server.with_part(part.name, state)

    def update(
        self, server: Server, uploads: Uploads, context: Context
    ) -> tuple[Server, dict[str, Scalar]]:
        def own(part: Part, change: Params | None = None) -> tuple[Uploads, OnServer]:
            messages = _select(uploads, lambda payload: payload.parts.get(part.name))
            known, state = vars(self.context(part, context)), server.parts.get(part.name)
            return messages, OnServer(
                **known, params=shared.params, state=state, deltas=deltas, change=change
            )

        shared = self.subset(server.model, personal=False)
        deltas = _select(uploads, lambda payload: payload.model.params)
        part = self.owner("aggregate")
        delta = deltas.mean if part.aggregate is None else part.aggregate(deltas, *own(part))
        for part in self.parts:
            if part.scale:
                delta = trees.scale(part.scale(*own(part)), delta)
        updates, optimizer = self.optimizer(context).update(
            trees.scale(-1, delta), server.optimizer, shared.params
        )
        # Running statistics are averaged. An adaptive optimizer could turn a variance negative.
        buffers = _select(uploads, lambda payload: payload.model.buffers).mean
        model = merge(server.model, trees.add(shared, Model(updates, buffers)))
        states = {
            p.name: p.update(server.parts[p.name], *own(p, updates)) for p in self.parts if p.update
        }
        if (part := self.owner("freeze")).refreeze:
            states[FROZEN] = part.refreeze(server.parts[FROZEN], deltas, own(part)[1])
        metrics: dict[str, Scalar] = {}
        for part in self.parts:
            if part.metrics:
                messages, known = own(part, updates)
                metrics |= part.metrics(deltas, messages, updates, known)
        return Server(model, optimizer, server.parts | states), metrics


def _with_frozen(model: Model, server: Server, task: Task) -> Model:
    """`model` with the arrays that the server holds frozen, as `task` applies it."""
    frozen = server.parts.get(FROZEN, {})
    changed = {name: array for name, array in frozen.items() if name in task.frozen}
    return merge(model, Model({k: v for k, v in frozen.items() if k not in changed}, changed))


def _select(uploads: Uploads, pick: Callable[[Payload], Tree]) -> Uploads:
    each = uploads.each and uploads.each._replace(messages=pick(uploads.each.messages))
    return uploads._replace(sum=pick(uploads.sum), each=each)
