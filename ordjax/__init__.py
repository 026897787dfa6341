from ordjax.models import Association, Cumulative, GlobalOdds
from ordjax.results import Fit, fit
from ordjax.refits.many import fit_many
