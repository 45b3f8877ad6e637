"""Run all the paper's experiments, and ours on levelup. Runs that scripts share are made once."""

import ablation
import appendix_g1
import beyond_the_paper
import figure_2
import figure_6
import figure_7
import figure_10
import figures_4_5
import table_1
from command import main

SCRIPTS = [figure_2, figures_4_5, figure_6, figure_7, table_1, appendix_g1, figure_10]
SCRIPTS += [ablation, beyond_the_paper]

if __name__ == "__main__":
    main(*SCRIPTS)
