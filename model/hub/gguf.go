package hub

import (
	"context"
	"errors"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"lockstep/model/checkpoint"
)

// ggufName matches llama.cpp's and vLLM's names for a GGUF model: a file, or a repository and a type such as Q4_K_M.
var ggufName = regexp.MustCompile(`(?i)\.gguf$|/.*:(UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*)$|-gguf:`)

// onlyGGUF reports whether a model with these files has its weights in GGUF, and in no format that can be read.
func onlyGGUF(files []string) bool {
	has := func(extension string) bool {
		return slices.ContainsFunc(files, func(file string) bool { return strings.EqualFold(path.Ext(file), extension) })
	}
	return has(".gguf") && !has(".safetensors")
}

// blameGGUF replaces a folder's error if its weights are GGUF. Whatever else is wrong with it follows from that.
func blameGGUF(err error, dir string) error {
	if err == nil {
		return nil
	}
	entries, _ := os.ReadDir(dir) // the first error stands
	var files []string
	for _, entry := range entries {
		files = append(files, entry.Name())
	}
	if onlyGGUF(files) {
		return checkpoint.ErrGGUF
	}
	return err
}

// blameGGUF does the same for a revision on the hub. If the hub lists no files, the model's name decides.
func (c *client) blameGGUF(ctx context.Context, err error, revision string) error {
	if _, unreachable := errors.AsType[transient](err); unreachable || ctx.Err() != nil {
		return err
	}
	_, files := c.files(ctx, revision)
	if onlyGGUF(files) || files == nil && strings.HasSuffix(strings.ToLower(c.model), "-gguf") {
		return checkpoint.ErrGGUF
	}
	return err
}
