package model

import "lockstep/model/identity"

// Identity is the config's part in a job's identity. A new field goes in with identity.IfSet,
// and its zero value must stand for what models did before it existed. Precision is not of the
// model's files, so a job lists it among its settings.
func (c Config) Identity() identity.Record {
	return identity.Record{
		identity.Always("Type", c.Type),
		identity.Always("Layers", c.Layers),
		identity.Always("Hidden", c.Hidden),
		identity.Always("Intermediate", c.Intermediate),
		identity.Always("Heads", c.Heads),
		identity.Always("KVHeads", c.KVHeads),
		identity.Always("HeadDim", c.HeadDim),
		identity.Always("Vocab", c.Vocab),
		identity.Always("Context", c.Context),
		identity.Always("NormEps", c.NormEps),
		identity.Always("Activation", uint8(c.Activation)),
		identity.Always("QKVBias", c.QKVBias),
		identity.Always("OutBias", c.OutBias),
		identity.Always("MLPBias", c.MLPBias),
		identity.Always("Bidirectional", c.Bidirectional),
		identity.Always("Headless", c.Headless),
		identity.Always("TiedHead", c.TiedHead),
		identity.Always("RoPE", c.RoPE.identity()),
		identity.Always("FirstPosition", c.FirstPosition),
		identity.Always("TokenTypes", c.TokenTypes),
		identity.Always("Windows", c.Windows),
		identity.Always("Experts", c.Experts.identity()),
		identity.IfSet("HeadNorm", c.HeadNorm),
		identity.IfSet("NormBias", c.NormBias),
		identity.IfSet("ScoreScale", c.ScoreScale),
		identity.IfSet("LocalLayers", c.LocalLayers),
		identity.IfSet("LocalRoPE", c.LocalRoPE.identityIfSet()),
		identity.IfSet("GlobalKVHeads", c.GlobalKV.Heads),
		identity.IfSet("GlobalHeadDim", c.GlobalKV.Dim),
		identity.IfSet("KeysAsValues", c.KeysAsValues),
		identity.IfSet("LayerInput", c.LayerInput),
		identity.IfSet("WideSharedMLP", c.WideSharedMLP),
		identity.IfSet("SharedKVLayers", c.SharedKVLayers),
		identity.IfSet("ScoreCap", c.ScoreCap),
		identity.IfSet("LogitCap", c.LogitCap),
		identity.IfSet("DeltaNet", c.DeltaNet.identityIfSet()),
		identity.IfSet("Latent", c.Latent.identityIfSet()),
		identity.IfSet("IndexHeads", c.Index.Heads),
		identity.IfSet("IndexDim", c.Index.Dim),
		identity.IfSet("IndexBudget", c.Index.Budget),
		identity.IfSet("Streams", c.Streams.Count),
		identity.IfSet("StreamRank", c.Streams.Rank),
		identity.IfSet("NGrams", c.NGrams.identityIfSet()),
		identity.IfSet("ShortFactors", c.LongRoPE.Short),
		identity.IfSet("LongFactors", c.LongRoPE.Long),
		identity.IfSet("OriginalContext", c.LongRoPE.OriginalContext),
		identity.IfSet("LongestContext", c.LongRoPE.LongestContext),
		identity.IfSet("EmbeddingMultiplier", c.Multipliers.Embedding),
		identity.IfSet("ResidualMultiplier", c.Multipliers.Residual),
		identity.IfSet("LogitsDivisor", c.Multipliers.Logits),
		identity.IfSet("Head", c.Head.identityIfSet()),
		identity.IfSet("Quantization", c.Quantization.Identity()),
	}
}

func (r RoPE) identityIfSet() identity.Record {
	if r == (RoPE{}) {
		return nil
	}
	return r.identity()
}

func (r RoPE) identity() identity.Record {
	return identity.Record{
		identity.Always("Type", r.Type),
		identity.Always("Theta", r.Theta),
		identity.Always("Factor", r.Factor),
		identity.Always("OriginalContext", r.OriginalContext),
		identity.Always("Slow", r.Slow),
		identity.Always("Fast", r.Fast),
		identity.Always("WholePairs", r.WholePairs),
		identity.Always("Scale", r.Scale),
		identity.IfSet("Share", r.Share),
		identity.IfSet("Interleaved", r.Interleaved),
	}
}

func (e Experts) identity() identity.Record {
	return identity.Record{
		identity.Always("Count", e.Count),
		identity.Always("Chosen", e.Chosen),
		identity.Always("Intermediate", e.Intermediate),
		identity.Always("Renormalize", e.Renormalize),
		identity.Always("Layers", e.Layers),
		identity.IfSet("Shared", e.Shared),
		identity.IfSet("Sigmoid", e.Sigmoid),
		identity.IfSet("Groups", e.Groups),
		identity.IfSet("ChosenGroups", e.ChosenGroups),
		identity.IfSet("Scale", e.Scale),
	}
}
