import jax
import jax.numpy as jnp
from jax import lax

from fedjax_sim.core import jaxprs


def test_dependence_is_followed_through_other_variables_and_into_calls():
    def function(a, b):
        return jax.jit(lax.cos)(lax.sin(a)) + lax.exp(b), lax.tanh(b)

    jaxpr = jax.make_jaxpr(function)(jnp.ones(2), jnp.ones(2)).jaxpr
    sine, call, exponential, total, tanh = jaxpr.eqns
    dependent, independent = jaxprs.split_by_dependence(jaxpr.eqns, jaxpr.invars[:1])
    assert (dependent, independent) == ([sine, call, total], [exponential, tanh])
    found = [one.primitive for one in jaxprs.downstream(jaxpr, jaxpr.invars[:1])]
    assert found == [lax.sin_p, call.primitive, lax.cos_p, lax.add_p]
