package model

import (
	"cmp"
	"fmt"
	"slices"

	"lockstep/device"
)

// Experts describes a mixture of experts. It is zero in a model that has none.
type Experts struct {
	Count, Chosen int
	Intermediate  int
	Renormalize   bool   // the chosen experts' shares add up to 1
	Layers        []bool // which layers have experts

	Shared int // the width of an expert that every row passes through, or 0

	Sigmoid              bool    // an expert's score is the sigmoid of its logit, and not the softmax
	Groups, ChosenGroups int     // experts are chosen from the best groups only; 0 is from all
	Scale                float32 // of the routed experts' shares; 0 stands for 1
}

func (e Experts) in(layer int) bool { return e.Count > 0 && e.Layers[layer] }

func (e Experts) routerSpec(maxRows int) device.RouterSpec {
	return device.RouterSpec{
		Experts: e.Count, Chosen: e.Chosen, Renormalize: e.Renormalize, MaxRows: maxRows,
		Sigmoid: e.Sigmoid, Groups: e.Groups, ChosenGroups: e.ChosenGroups, Shared: e.Shared > 0,
	}
}

func (f *configFile) checkExperts(e Experts) error {
	return cmp.Or(
		f.checkSize("num_experts", e.Count, device.MaxExperts),
		f.checkSize("num_experts_per_tok", e.Chosen, e.Count),
		f.checkSize("moe_intermediate_size", e.Intermediate, maxDimension),
	)
}

// qwenMoE has the names that most families use. Only some have a shared expert.
func qwenMoE() moeSpec {
	return moeSpec{router: "gate", experts: "experts.", expert: llamaMLP(), shared: "shared_expert.", sharedGate: "shared_expert_gate"}
}

// deepSeekMoE has the names that go with readDeepSeekExperts.
func deepSeekMoE() moeSpec {
	return moeSpec{router: "gate", experts: "experts.", expert: llamaMLP(), shared: "shared_experts.", choiceBias: "gate.e_score_correction_bias"}
}

// deepSeekKeys are those of DeepSeek-V3's mixture that configFile lacks.
type deepSeekKeys struct {
	Shared       int      `json:"n_shared_experts"`
	Groups       int      `json:"n_group"`
	ChosenGroups int      `json:"topk_group"`
	Scale        float32  `json:"routed_scaling_factor"`
	DenseLayers  int      `json:"first_k_dense_replace"`
	LayerTypes   []string `json:"mlp_layer_types"` // in place of DenseLayers
}

// readDeepSeekExperts reads the mixture of DeepSeek-V3, which others have taken up. k holds the family's defaults.
func readDeepSeekExperts(f *configFile, c *Config, k deepSeekKeys) error {
	// Transformers reads none of the refused keys, but the models' own code does.
	if err := cmp.Or(
		f.decode(&k), f.refuseUnless("scoring_func", `"sigmoid"`), f.refuseUnless("topk_method", `"noaux_tc"`), f.refuseUnless("moe_layer_freq", "1"),
	); err != nil {
		return err
	}
	sparse, err := k.sparseLayers(c.Layers)
	if err != nil || !slices.Contains(sparse, true) {
		return err
	}
	if !slices.Contains(sparse, false) {
		c.Intermediate = 0
	}
	e := &c.Experts
	*e = Experts{
		Count: f.Experts, Chosen: f.Chosen, Intermediate: f.ExpertIntermediate, Renormalize: f.Renormalize,
		Shared: k.Shared * f.ExpertIntermediate, Sigmoid: true, Scale: k.Scale, Layers: sparse,
	}
	if err := f.checkExperts(*e); err != nil {
		return err
	}
	if !(k.Scale > 0) {
		return fmt.Errorf("routed_scaling_factor is %v, and must be positive", k.Scale)
	}
	return cmp.Or(f.checkSize("n_shared_experts", k.Shared, maxDimension/e.Intermediate), f.readExpertGroups(e, k.Groups, k.ChosenGroups))
}

// sparseLayers says which layers have experts.
func (k *deepSeekKeys) sparseLayers(layers int) (sparse []bool, err error) {
	for i := range layers {
		switch {
		case k.LayerTypes == nil:
			sparse = append(sparse, i >= k.DenseLayers)
		case len(k.LayerTypes) != layers || k.LayerTypes[i] != "sparse" && k.LayerTypes[i] != "dense":
			return nil, fmt.Errorf("mlp_layer_types must say dense or sparse for each of the %d layers", layers)
		default:
			sparse = append(sparse, k.LayerTypes[i] == "sparse")
		}
	}
	return sparse, nil
}

func (f *configFile) readExpertGroups(e *Experts, groups, chosen int) error {
	if err := cmp.Or(f.checkSize("n_group", groups, device.MaxExpertGroups), f.checkSize("topk_group", chosen, groups)); err != nil || chosen == groups {
		return err
	}
	switch size := e.Count / groups; {
	case size < 2 || e.Count%groups != 0:
		return fmt.Errorf("n_group is %d, and must divide the %d experts into groups of two or more", groups, e.Count)
	case chosen*size < e.Chosen:
		return fmt.Errorf("topk_group is %d, which leaves %d experts for a num_experts_per_tok of %d", chosen, chosen*size, e.Chosen)
	}
	e.Groups, e.ChosenGroups = groups, chosen
	return nil
}
