//go:build real

package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

// pythonStage starts a worker whose handler is a script.
func (d *deploy) pythonStage(script string, flags ...string) {
	path := filepath.Join(d.t.TempDir(), "stage.py")
	fixture.Must(d.t, os.WriteFile(path, []byte(script), 0o600))
	env := []string{"WORKER_SECRET_KEY=" + deployKey, "STAGE=" + path, "PYTHONPATH=" + filepath.Join(fixture.Root(), "python")}
	d.start(env, d.args(append(flags, `--handler="$LOCKSTEP_TEST_PYTHON" "$STAGE"`)...)...)
}

// lightx2vStandIn has the names that the manual's handler imports, and nothing of LightX2V.
const lightx2vStandIn = `
import os, pathlib, sys, time, types
from unittest import mock

def mark(name):
    pathlib.Path(os.environ["MARKS"], f"{name}-{os.environ['RANK']}").touch()

class Runner:
    def __init__(self, config):
        self.config = config
    def run_pipeline(self, info):
        mark(info.prompt + "-started")
        while info.prompt == "endless":
            self.check_stop()
            time.sleep(0.05)
        if os.environ["RANK"] == "0":
            image = "+".join(pathlib.Path(path).read_text() for path in info.image_path.split(","))
            pathlib.Path(info.save_result_path).write_text(f"{self.config['model_path']} {info.prompt} {info.seed} {image}")
    def end_run(self):
        mark("ended")

module = mock.Mock(init_runner=Runner, init_empty_input_info=lambda task: types.SimpleNamespace(), set_config=lambda args: vars(args) | {"parallel": True})
for name in "lightx2v.infer", "lightx2v.utils.input_info", "lightx2v.utils.set_config", "lightx2v_platform.registry_factory":
    sys.modules[name] = module
`

func TestRealLightX2VHandlerOfTheManualRunsOnAStandIn(t *testing.T) {
	manual, err := os.ReadFile(filepath.Join(fixture.Root(), "docs", "reference", "protocols.md"))
	fixture.Must(t, err)
	_, script, _ := strings.Cut(string(manual), "```python")
	script, _, _ = strings.Cut(script, "```")
	d := newDeploy(t)
	d.pythonStage(lightx2vStandIn+script, "--nproc-per-node=2", "--model_path=/wan")
	video := func(task *deployTask) {
		d.putFile(task.id+"-input_image.png", "pixels")
		task.inputs, task.outputs = map[string]string{"input_image": task.id + "-input_image.png"}, map[string]string{"output_video": task.id + "-output_video.mp4"}
	}
	doomed, next := d.submit("endless", video), d.submit("cat", video)
	d.awaitRanks("endless-started")
	d.locked(func() { doomed.status = "CANCEL" })
	d.awaitRanks("ended")
	d.expect(next, "SUCCEED")
	d.expectFile("cat-output_video.mp4", "/wan cat 42 pixels")

	d.expect(d.submit("list", video, func(task *deployTask) {
		d.putFile("list-input_image/input_image_1.png", "one")
		d.putFile("list-input_image/input_image_2.png", "two")
		task.params["extra_inputs"] = map[string][]string{"input_image": {"input_image/input_image_1", "input_image/input_image_2"}}
	}), "SUCCEED")
	d.expectFile("list-output_video.mp4", "/wan list 42 one+two")
}

func TestRealLightX2VStagesPassTensorsInObjects(t *testing.T) {
	d := newDeploy(t)
	d.pythonStage(`
import torch
from lockstep_handler import Handler, load_object, save_object

class Stage(Handler):
    def postprocess(self, item, result):
        if item.inputs:
            save_object(load_object(item.inputs["text"])["context"][0].sum().item(), item.outputs["result"])
        else:
            save_object({"context": [torch.arange(5)], "context_null": None, "loss": float("nan")}, item.outputs["result"])

Stage().serve()`)
	d.expect(d.submit("encode"), "SUCCEED")
	d.expectFile("encode-result", `{"context": ["encode-result-context-0.pt"], "context_null": null, "loss": NaN}`)
	d.expect(d.submit("sum", func(task *deployTask) { task.inputs["text"] = "encode-result" }), "SUCCEED")
	d.expectFile("sum-result", "10")
}
