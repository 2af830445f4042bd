package openai

import "lockstep/device"

// Answer is what a model made of a Request, or has made so far.
type Answer struct {
	ID      string // unique, in hex, without the endpoint's prefix
	Model   string
	Created int64 // Unix seconds

	Inputs  []Input  // one for each prompt
	Choices []Choice // the samples of each input in turn
}

// Input is a prompt as the model read it.
type Input struct {
	IDs    []int32
	Cached int     // tokens that the prefix cache had
	Text   string  // for an echo
	Scores []Token // of each id, if the request asks for them. The first is Unscored.
}

// Choice is a continuation of an Input.
type Choice struct {
	Tokens       []Token // with the one that ended it
	Text         []byte
	FinishReason string  // "stop" or "length", once it has ended
	StopReason   any     // the stop string or the stop token's id that ended it, or nil
	Labels       []Label // for each of the request's
}

// Token is one token of a text.
type Token struct {
	device.Scored
	Top      []device.Scored
	Offset   int  // characters before it in its input or choice
	Unscored bool // it starts a prompt, so that it has no logprob
}

// Vocabulary spells tokens.
type Vocabulary interface {
	TokenBytes(id int32) []byte
}
