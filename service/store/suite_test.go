package store

import (
	"reflect"
	"runtime"
	"strings"
	"testing"
)

// suite is what every engine must pass.
func suite(t *testing.T, fresh place) {
	for _, test := range []func(*rig){
		submitChecksAndKeys, depthLimit, listing, textStaysText, waitAndPartials,
		claimOrder, fencing, retries, poisonGoesAlone, crashesFailOnlyTheirCause, pardonedSubtaskRunsAlone,
		silentWorker, rejoin, orders, largeClaimsAreCut,
		stagesPassValuesAndFiles, failureSkipsAndResumes, missingValue, chatsKeepTheirDate, cancel, concurrency, batching, timeout,
		batchFromStartToEnd, batchPin, batchCancel, batchRefusals, largeResults, fileRecords, prune, pruneLeftovers, forget,
		linesGoWithFiles, listsPassWhatIsDeleted, fileKeys, pingFollowsWrites,
		newerSchema, migration, failedWriteHarmsNoOther, manyWorkers, ingestionSurvivesKill, matchesModel, plansUseIndexes,
	} {
		name := runtime.FuncForPC(reflect.ValueOf(test).Pointer()).Name()
		t.Run(name[strings.LastIndex(name, ".")+1:], func(t *testing.T) {
			t.Parallel()
			test(newRig(t, fresh(t)))
		})
	}
}

func TestSQLite(t *testing.T) { suite(t, inFolder) }
