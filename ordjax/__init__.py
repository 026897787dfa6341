from ordjax.models import Association, Cumulative, GlobalOdds
from ordjax.results import Fit, fit
from ordjax.refits.many import fit_many
from ordjax.inference.comparison import compare
from ordjax.inference.odds import observed_odds
from ordjax.penalties import Firth, Ridge, Smooth
from ordjax.report.summary import side_by_side
