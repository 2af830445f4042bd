package worker

import (
	"bufio"
	"os/exec"
	"testing"

	"lockstep/test/fixture"
)

func TestARanksDescendantsCountInItsMemory(t *testing.T) {
	const held = 16 << 20
	// The rank's child has a child that fills its memory, and then waits for the end of its input.
	rank := exec.Command("sh", "-c", `( (text=$(head -c 16777216 /dev/zero | tr '\0' x); echo full; read -r end); : ); :`)
	input, err := rank.StdinPipe()
	fixture.Must(t, err)
	output, err := rank.StdoutPipe()
	fixture.Must(t, err)
	fixture.Must(t, rank.Start())
	_, err = bufio.NewReader(output).ReadString('\n')
	fixture.Must(t, err)

	m := meter{pids: func() []int { return []int{rank.Process.Pid} }}
	if got := m.read().Memory; got < held {
		t.Errorf("the rank has %d bytes, want at least %d", got, held)
	}
	fixture.Must(t, input.Close())
	fixture.Must(t, rank.Wait())
}
