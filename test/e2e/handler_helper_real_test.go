//go:build real

package e2e

import (
	"regexp"
	"strings"
	"testing"
)

func TestRealHandlerNoticesEditsOfItsOwnModules(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PYTHONDONTWRITEBYTECODE", "1")
	putText(t, dir+"/main.py", `
import os, sys, yaml, beside
from lockstep_handler import Handler
class Sum(Handler):
    def setup(self):
        sys.path.append(os.path.dirname(__file__) + "/lib")
        import package.inner
    def postprocess(self, item, result):
        import late
        return beside.n + sys.modules["package.inner"].n + late.n
Sum().serve()`)
	modules := []string{"beside.py", "lib/package/inner.py", "late.py"}
	for _, name := range append(modules, "unused.py") {
		putText(t, dir+"/"+name, "n = 1")
	}
	j, command := handlerJob(t, `{}`), withHelper(t)+" "+dir+"/main.py"
	j.handle(command).expect(0)
	if record := readText(t, j.out); strings.Contains(record, "site-packages") || strings.Contains(record, "/json/") {
		t.Errorf("the record has more than the user's code: %s", record)
	}
	putText(t, dir+"/unused.py", "n = 2")
	for _, name := range modules {
		j.handle(command).expect(0, "1 kept")
		putText(t, dir+"/"+name, "n = 2")
		log := j.handle(command).expect(2, name+`" has changed`).log()
		j.handle(command, strings.Fields(regexp.MustCompile(`--handler-version \w+`).FindString(log))...).expect(0, "1 kept")
		putText(t, dir+"/"+name, "n = 1")
	}
	j.wantLines("3")
}

func TestRealHandlerMayCallItsMethodsFromAnywhere(t *testing.T) {
	j := handlerJob(t, `{}`)
	j.handle(pythonCommand(t, `
from lockstep_handler import Handler
def timed(step):
    return lambda *arguments: step(*arguments)
class H(Handler):
    def load(self, n):
        self.n = n
    def predict(self):
        return self.n
    @timed
    def postprocess(self, item, result):
        return self.predict()
h = H()
h.load(7)
h.serve()`)).expect(0)
	j.wantLines("7")
}

func TestRealHandlerWithASkippedStepIsRefused(t *testing.T) {
	const prepares = "    def preprocess(self, item): return 1\n"
	echo := handlerJob(t, `{"a":1}`)
	echo.handle(pythonCommand(t, "from lockstep_handler import Handler; Handler().serve()")).expect(0)
	echo.wantLines(`{"a":1}`)
	for body, phrase := range map[string]string{
		"    def setup(self): pass":                                                                        "overrides none of",
		"    def proces(self, batch): pass":                                                                "H.proces is never called", //nolint:misspell // on purpose
		prepares + "    def process_batch(self, batch): pass":                                              "H.process_batch is never called",
		prepares + "    def post_process(self, item, result): pass":                                        "the step postprocess",
		prepares + "    async def setup(self): pass":                                                       "is async",
		prepares + "def process(self, batch): pass":                                                        "lies outside the class",
		"    def setup(self): self.process = lambda batch: [1]":                                            "",
		"    def run(self): self.serve()\n" + prepares:                                                     "",
		"    def process(self, batch): return [self._postprocess()]\n    def _postprocess(self): return 1": "",
	} {
		j := handlerJob(t, `{}`)
		p := j.handle(pythonCommand(t, "from lockstep_handler import Handler\nclass H(Handler):\n"+body+"\nH().serve()"))
		if phrase != "" {
			p.expect(2, phrase)
			continue
		}
		p.expect(0)
		j.wantLines("1")
	}
}
