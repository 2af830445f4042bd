// Greedy continuous batching on llama.cpp, for peer_llama.py. It is in C because the library's structs differ between
// its builds. It schedules as llama-server does, without the cost of HTTP and of a chain of samplers.
#include <llama.h>
#include <stdlib.h>

enum { STEP_TOKENS = 2048 };

struct llama_model *load(const char *path) {
  llama_backend_init();
  struct llama_model_params params = llama_model_default_params();
  params.n_gpu_layers = 0;
  return llama_model_load_from_file(path, params);
}

// Writes a copy of a model in Q8_0 or Q4_0, as llama-quantize does. Returns 0 on success.
int quantize(const char *from, const char *to, int bits) {
  llama_backend_init();
  struct llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = bits == 8 ? LLAMA_FTYPE_MOSTLY_Q8_0 : LLAMA_FTYPE_MOSTLY_Q4_0;
  return llama_model_quantize(from, to, &params);
}

// Makes room for some sequences at once, each of at most that length.
struct llama_context *open_context(struct llama_model *model, int slots, int length, int threads, int flash) {
  struct llama_context_params params = llama_context_default_params();
  params.n_seq_max = slots;
  params.n_ctx = slots * length;
  params.n_batch = STEP_TOKENS;
  params.n_threads = params.n_threads_batch = threads;
  params.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  params.kv_unified = false;
  params.no_perf = true;
  return llama_init_from_model(model, params);
}

void close_context(struct llama_context *context) { llama_free(context); }

static int largest(const float *logits, int count) {
  float most = logits[0];
#pragma omp simd reduction(max : most)
  for (int i = 0; i < count; i++) most = logits[i] > most ? logits[i] : most;
  int i = 0;
  while (i < count - 1 && logits[i] != most) i++;
  return i;
}

int vocabulary(struct llama_model *model) { return llama_vocab_n_tokens(llama_model_get_vocab(model)); }

// Computes one sequence of at most STEP_TOKENS from its start. Returns a row of logits for each token, or NULL.
const float *all_logits(struct llama_context *context, const int *tokens, int length) {
  llama_memory_clear(llama_get_memory(context), false);
  struct llama_batch batch = llama_batch_init(length, 0, 1);
  batch.n_tokens = length;
  for (int i = 0; i < length; i++) {
    batch.token[i] = tokens[i];
    batch.pos[i] = i;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = true;
  }
  int error = llama_decode(context, batch);
  llama_batch_free(batch);
  return error ? NULL : llama_get_logits(context);
}

// Fills each row of tokens, of that stride, from known[i] up to wanted[i]. Returns llama_decode's error, or 0.
int generate(struct llama_context *context, int requests, int stride, int *tokens, int *known, const int *wanted) {
  int slots = llama_n_seq_max(context), admitted = 0, finished = 0, error = 0;
  int vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  struct slot {
    int request, computed, logits; // the first and last are -1 for none
  } *all = malloc(slots * sizeof *all);
  for (int s = 0; s < slots; s++) all[s].request = -1;
  struct llama_batch batch = llama_batch_init(STEP_TOKENS, 0, 1);

  while (finished < requests) {
    batch.n_tokens = 0;
    for (int s = 0; s < slots; s++) {
      struct slot *slot = &all[s];
      if (slot->request < 0 && admitted < requests) {
        *slot = (struct slot){.request = admitted++};
        llama_memory_seq_rm(llama_get_memory(context), s, -1, -1);
      }
      slot->logits = -1;
      while (slot->request >= 0 && slot->computed < known[slot->request] && batch.n_tokens < STEP_TOKENS) {
        int i = batch.n_tokens++;
        batch.token[i] = tokens[slot->request * stride + slot->computed];
        batch.pos[i] = slot->computed++;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = s;
        batch.logits[i] = slot->computed == known[slot->request];
        if (batch.logits[i]) slot->logits = i;
      }
    }
    if ((error = llama_decode(context, batch))) break;
    for (struct slot *slot = all; slot < all + slots; slot++) {
      if (slot->logits < 0) continue;
      int r = slot->request;
      tokens[r * stride + known[r]++] = largest(llama_get_logits_ith(context, slot->logits), vocab);
      if (known[r] == wanted[r]) slot->request = -1, finished++;
    }
  }
  llama_batch_free(batch);
  free(all);
  return error;
}
