package batchfile

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"

	"lockstep/source/batchfile/internal/envelope"
)

// Shard is one of the disjoint parts of an input. It is the value of a flag, and
// its zero value is the whole input.
type Shard struct{ index, count uint64 }

// Set reads "I/N", with I from 0.
func (s *Shard) Set(text string) error {
	first, second, _ := strings.Cut(text, "/")
	index, indexErr := strconv.ParseUint(first, 10, 32)
	count, countErr := strconv.ParseUint(second, 10, 32)
	if indexErr != nil || countErr != nil || index >= count {
		return errors.New("want I/N with I from 0 to N-1, such as 0/4")
	}
	*s = Shard{index, count}
	return nil
}

func (s *Shard) String() string {
	if s.count == 0 {
		return ""
	}
	return fmt.Sprintf("%d/%d", s.index, s.count)
}

// Type names the value in a command's help.
func (*Shard) Type() string { return "I/N" }

// holds goes by the custom_id, so that a request keeps its shard when it is moved or
// edited and duplicates meet. A line without one goes by its content. Stored outputs
// depend on this choice, as they do on the request_hash.
func (s *Shard) holds(req envelope.Request) bool {
	if s.count <= 1 {
		return true
	}
	key := req.Hash
	if req.ID != nil {
		key = xxh3.Hash(req.ID)
	}
	return key%s.count == s.index
}

// settings makes the shard a part of the job_hash, so that no other resumes its output.
func (s *Shard) settings() []Setting {
	if s.count <= 1 {
		return nil
	}
	return []Setting{{Name: "shard", Value: s.String()}}
}
