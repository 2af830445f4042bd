// Package modeldir is what every runner does with a Hugging Face model folder
// before it loads a weight: check it, identify it, and see that it fits.
package modeldir

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/zeebo/xxh3"

	"lockstep/internal/permanent"
	"lockstep/model"
	"lockstep/model/checkpoint"
	"lockstep/model/identity"
	"lockstep/model/modelfile"
	"lockstep/text/tokenizer"
)

// Refuse says that a model's files are damaged or unsupported, so that it will never run as asked. It leaves nil as it is.
func Refuse(err error) error {
	if err == nil {
		return nil
	}
	return permanent.Usage(err)
}

// Folder is a model folder whose configuration has been checked.
type Folder struct {
	Dir       string
	Tokenizer string // the folder of the tokenizer's files, which is Dir unless another was asked for
	Config    model.Config
	Stored    *model.Stored // once it is open
	weights   *checkpoint.Checkpoint
}

// Options is what a job asks of any kind of model.
type Options struct {
	// MaxModelLen bounds the tokens of a sequence. 0 is the model's own limit.
	MaxModelLen int
	// Quantization is what may be rounded to save memory and time.
	Quantization Quantization
	// Tokenizer, unless it is empty, is a folder whose tokenizer and chat template replace the model's.
	Tokenizer string
}

// Read refuses a model that cannot run on that many ranks, or as o asks. It needs no weights in dir.
func Read(dir string, ranks int, o Options) (*Folder, error) {
	f, err := ReadConfig(dir, ranks, o)
	if err != nil {
		return nil, err
	}
	return f, checkTokenizer(f.Tokenizer)
}

// ReadConfig is Read for a folder that need not have a tokenizer either.
func ReadConfig(dir string, ranks int, o Options) (*Folder, error) {
	if err := refuseFiles(dir); err != nil {
		return nil, err
	}
	config, err := model.ReadConfig(dir)
	if err != nil {
		return nil, err
	}
	if err := config.CheckRanks(ranks); err != nil {
		return nil, err
	}
	if config.Precision, err = o.Quantization.precision(config.Quantization); err != nil {
		return nil, err
	}
	if err := checkFiles(dir, modelFiles()); err != nil {
		return nil, err
	}
	if config = config.Extend(o.MaxModelLen); o.MaxModelLen > config.Context {
		return nil, fmt.Errorf("--max-model-len %d exceeds the model's context of %d tokens", o.MaxModelLen, config.Context)
	}
	return &Folder{Dir: dir, Tokenizer: cmp.Or(o.Tokenizer, dir), Config: config}, nil
}

// Open opens the weights, and has find check them. After an error there is nothing to close.
func (f *Folder) Open(find func(model.Config, *checkpoint.Checkpoint) (*model.Stored, error)) (err error) {
	if f.weights, err = checkpoint.Open(f.Dir); err != nil {
		return Refuse(err)
	}
	if f.Stored, err = find(f.Config, f.weights); err != nil {
		return errors.Join(Refuse(err), f.Close())
	}
	return nil
}

// Close releases the weights' files.
func (f *Folder) Close() error { return f.weights.Close() }

// Digests identifies, in hex, the parts of a model that decide its answers. None depends on a path.
type Digests struct {
	Weights, Config, Tokenizer, Defaults string
	// These are what output format 1 recorded for the same files, where that is not Tokenizer or Defaults.
	Format1Tokenizer, Format1Defaults string
	// Format1Unparsed is what format 1 recorded for Tokenizer if its release could not parse the chat template.
	Format1Unparsed string
}

// Digests reads the weights only if they have changed since it last did. template
// identifies any chat template, and defaults is what the runner took from other files.
func (f *Folder) Digests(ctx context.Context, template string, defaults identity.Record) (Digests, error) {
	weights, err := f.weights.Fingerprint(ctx)
	if err != nil {
		return Digests{}, err
	}
	vocabulary, err := readTokenizer(f.Tokenizer)
	if err != nil {
		return Digests{}, err
	}
	special, err := tokenizer.ReadConfig(f.Tokenizer)
	if err != nil {
		return Digests{}, Refuse(err)
	}
	d := Digests{
		Weights: weights[:16], Config: f.Config.Identity().Digest(), Defaults: defaults.Digest(),
		Tokenizer: identity.DigestList(xxh3.Hash(vocabulary), special.Fingerprint(), template),
	}
	if template != "" {
		d.Format1Unparsed = identity.DigestList(xxh3.Hash(vocabulary), special.Fingerprint(), "")
	}
	if extra := special.ExtraTokens(vocabulary); extra != "" {
		d.Format1Tokenizer = d.Tokenizer
		d.Tokenizer = identity.DigestList(d.Format1Tokenizer, extra)
	}
	return d, nil
}

// ReadJSON reads one of a model's files into v.
func ReadJSON(path string, v any) error {
	data, err := modelfile.Read(path)
	if err != nil {
		return err
	}
	err = json.Unmarshal(data, v)
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		key := cmp.Or(mistyped.Field[strings.LastIndex(mistyped.Field, ".")+1:], "the file")
		return fmt.Errorf("%s: %s cannot be a JSON %.80s", path, key, mistyped.Value)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}
