package quant

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/tidwall/gjson"

	"lockstep/model/checkpoint"
	"lockstep/model/modelfile"
)

// dialect is one library's way to describe and to store quantised weights.
type dialect struct {
	// parse adds the rules that the settings give, or refuses them.
	parse func(s *Scheme, in settings)
	// find takes the tensors of a module that is not plain.
	find func(t *tensors, l layout)
}

var dialects = map[string]dialect{
	"fp8":                {parseFP8, findFP8},
	"fbgemm_fp8":         {parseFBGEMM, findFP8},
	"compressed-tensors": {parseCompressed, findCompressed},
	"awq":                {parseAWQ, findAWQ},
	"gptq":               {parseGPTQ, findGPTQ},
	"mxfp4":              {parseMXFP4, findMXFP4},
	"modelopt":           {parseModelOpt, findModelOpt},
}

// sideFiles are where libraries write their settings beside config.json, each with the method of one that names none.
var sideFiles = []struct{ name, method string }{
	{"hf_quant_config.json", "modelopt"},
	{"quantize_config.json", "gptq"},
	{"quant_config.json", "awq"},
	{"quantization_config.json", ""},
}

// Files lists the files beside config.json that ReadScheme reads, if a model has them.
func Files() []string {
	var names []string
	for _, f := range sideFiles {
		names = append(names, f.name)
	}
	return names
}

// ReadScheme reads the scheme of the model in dir, whose config.json holds config.
func ReadScheme(dir string, config []byte) (Scheme, error) {
	files := map[string][]byte{"config.json": config}
	for _, name := range Files() {
		data, err := modelfile.Read(filepath.Join(dir, name))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return Scheme{}, err
		}
		files[name] = data
	}
	return parseScheme(dir, files)
}

// parseScheme goes by config.json, as Transformers does. A side file of the same method adds the keys that it lacks.
func parseScheme(dir string, files map[string][]byte) (Scheme, error) {
	var err error
	open := func(name string) settings {
		path, data := filepath.Join(dir, name), files[name]
		if !json.Valid(data) || !gjson.ParseBytes(data).IsObject() {
			err = cmp.Or(err, fmt.Errorf("%s is not a JSON object; download or copy it again", path))
			data = nil
		}
		return newSettings(path+": ", gjson.ParseBytes(data), &err)
	}
	in, found := settingsIn(open("config.json"))
	method := methodOf(in, "")
	for _, f := range sideFiles {
		if _, ok := files[f.name]; !ok {
			continue
		}
		side := open(f.name)
		own := methodOf(side, f.method)
		if side.values["quantization"].IsObject() {
			side = side.object("quantization")
		}
		if !found {
			in, method, found = side, own, true
		} else if own == method {
			in = in.over(side, side.keys...)
		}
	}
	if !found {
		return Scheme{}, err
	}
	s := Scheme{Method: method}
	if d, known := dialects[method]; known {
		d.parse(&s, in)
	} else {
		in.refuse(in.spelling("quant_method", "method", "load_in_4bit", "load_in_8bit"), adviceFor(method))
	}
	if err != nil {
		return Scheme{}, err
	}
	return s, nil
}

// settingsIn finds the settings in config.json. Those of the whole checkpoint come before those of its text model.
func settingsIn(config settings) (in settings, found bool) {
	places := []settings{config}
	if config.values["text_config"].IsObject() {
		places = append(places, config.object("text_config"))
	}
	for _, place := range places {
		place.refuseAny("in place of MLX's weights, "+useInt4, "quantization")
		for _, key := range []string{"quantization_config", "compression_config"} {
			if place.says(key) {
				return place.object(key), true
			}
		}
	}
	return settings{err: config.err}, false
}

// methodOf names the dialect. Early files of some libraries leave that to be guessed.
func methodOf(in settings, otherwise string) string {
	switch method := in.word(in.spelling("quant_method", "method"), ""); {
	case method == "compressed_tensors" || method == "sparseml":
		return "compressed-tensors"
	case strings.HasPrefix(method, "modelopt"):
		return "modelopt"
	case method != "":
		return method
	case in.has("quant_algo") || in.values["producer"].Get("name").Str == "modelopt":
		return "modelopt"
	case in.has("config_groups") || in.has("sparsity_config"):
		return "compressed-tensors"
	case in.says("load_in_4bit") || in.says("load_in_8bit"):
		return "bitsandbytes"
	}
	return otherwise
}

// adviceFor says what to use in place of a method that Lockstep does not read.
func adviceFor(method string) string {
	switch method {
	case "gguf":
		return checkpoint.ErrGGUF.Error()
	case "bitsandbytes":
		return "in place of bitsandbytes, " + useInt4
	case "auto-round":
		return "export the model in AutoRound's auto_gptq, auto_awq or llm_compressor format"
	}
	return useAnother
}
