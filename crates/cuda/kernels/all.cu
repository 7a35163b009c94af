// Every kernel, for one image.

#include "attention.cu"
#include "experts.cu"
#include "heads.cu"
#include "low_rank.cu"
#include "probes.cu"
#include "product.cu"
#include "product_hopper.cu"
#include "recurrent.cu"
#include "rows.cu"
#include "sampler.cu"
#include "tower.cu"
