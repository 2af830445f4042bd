package sentence

import (
	"bytes"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"lockstep/device"
	"lockstep/model"
	"lockstep/model/checkpoint"
)

// torchClass is the name of a class of torch.nn, given its whole path. Any other path stays whole.
func torchClass(path string) string {
	if !strings.HasPrefix(path, "torch.nn.") {
		return path
	}
	return path[strings.LastIndex(path, ".")+1:]
}

// readDense reads the Dense module in dir, which takes rows of that width. It copies the weights, which are small.
func readDense(dir string, width int) (d model.Dense, err error) {
	s := open(filepath.Join(dir, "config.json"))
	if err := s.require(); err != nil {
		return d, err
	}
	inputs, outputs, bias, activation := 0, 0, true, "torch.nn.Tanh"
	s.count("in_features", &inputs)
	s.count("out_features", &outputs)
	s.take("bias", &bias)
	s.take("activation_function", &activation)
	s.only("module_input_name", `"sentence_embedding"`)
	s.only("module_output_name", `"sentence_embedding"`)
	s.only("use_residual", "false")
	if inputs != width || outputs == 0 {
		s.fail("in_features and out_features are %d and %d, and the module before it gives %d values", inputs, outputs, width)
	}
	known := []model.HeadActivation{model.HeadIdentity, model.HeadTanh, model.HeadReLU, model.HeadGELU}
	if d.Activation = model.HeadActivation(torchClass(activation)); !slices.Contains(known, d.Activation) {
		s.fail("activation_function %q is not supported; Lockstep runs torch.nn's %q", activation, known)
	}
	if err := s.done(); err != nil {
		return d, err
	}

	weights, err := checkpoint.Open(dir)
	if err != nil {
		return d, err
	}
	defer func() { err = errors.Join(err, weights.Close()) }()
	if d.Weight, err = copyMatrix(weights, "linear.weight", outputs, inputs); err == nil && bias {
		d.Bias, err = copyMatrix(weights, "linear.bias", 1, outputs)
	}
	if err != nil {
		return d, err
	}
	d.Digest, err = weights.Fingerprint(context.Background())
	if !bias && weights.Has("linear.bias") {
		s.fail("bias is false, but the weights have one")
	}
	return d, errors.Join(err, s.err)
}

func copyMatrix(weights *checkpoint.Checkpoint, name string, rows, cols int) (device.Tensor, error) {
	t, err := weights.Matrix(name, rows, cols)
	if err != nil {
		return t, err
	}
	return device.HostTensor(t.Shape, bytes.Clone(t.Flat().Row(0))), nil
}
