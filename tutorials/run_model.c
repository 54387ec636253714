/* Runs deploy.py's model, which takes rows of four features and gives scores for each row:
 *
 *     tvm-tf compile saved_model -o libmodel.so
 *     tvm-tf compile libmodel.so --emit header -o model.h
 *     cc run_model.c -I. -L. -lmodel -Wl,-rpath,'$ORIGIN' -o run_model
 *
 * docs/c-api.md describes the rest of the API.
 */
#include <stdio.h>

#include "model.h"

int main(void) {
  float features[] = {0.5f, -1.0f, 2.0f, 0.25f};
  int64_t shape[] = {1, 4};
  DLTensor input = {.data = features, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};

  ttf_model* model;
  DLManagedTensorVersioned* output;
  if (ttf_open(&model, 0) || ttf_run(model, NULL, &input, 1, &output, 1)) {
    fprintf(stderr, "%s\n", ttf_error());
    ttf_close(model);
    return 1;
  }

  const float* scores = output->dl_tensor.data;
  for (int64_t k = 0; k < output->dl_tensor.shape[1]; k++) printf("%g\n", scores[k]);

  output->deleter(output);
  ttf_close(model);
  return 0;
}
