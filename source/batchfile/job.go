package batchfile

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"lockstep/internal/excerpt"
	"lockstep/runner"
)

// Setting is one thing that changes answers, such as the weights or the seed.
type Setting struct {
	Name, Value string
	// Format1 is the value that output format 1 recorded for the same job, where that is not Value.
	Format1 string
	// OtherFormat1 is a second value that format 1 may have recorded, where only the output can tell which.
	OtherFormat1 string
}

// dateSetting is the day on which a dated job began.
const dateSetting = "date"

// identity is what all the answers of a job have in common.
type identity struct {
	job      string // the job_hash
	format1  string // the job_hash that format 1 gave the same job
	settings []Setting
	date     string // empty unless the job is dated
	fixed    bool   // a stored result has that date
}

func newIdentity(settings []Setting, dated bool) identity {
	if dated {
		return identityOn(time.Now().Format(time.DateOnly), settings)
	}
	return identityOn("", settings)
}

func identityOn(date string, settings []Setting) identity {
	now := slices.Clone(settings)
	if date != "" {
		now = append(now, Setting{Name: dateSetting, Value: date})
	}
	before := slices.Clone(now)
	for i, s := range before {
		before[i].Value = cmp.Or(s.Format1, s.Value)
	}
	return identity{job: jobHash(now), format1: jobHash(before), settings: settings, date: date}
}

// hashIn returns the job_hash as an output format has it.
func (id *identity) hashIn(version int64) string {
	if version == 1 {
		return id.format1
	}
	return id.job
}

// adopts reports whether a stored result is this job's. A dated job takes the date of the first that it sees.
func (id *identity) adopts(rec record) bool {
	if rec.version == 1 && !id.fixed {
		id.takeOtherFormat1(splitJob(string(rec.job)))
	}
	if id.date != "" && !id.fixed {
		date := splitJob(string(rec.job))[dateSetting]
		if _, err := time.Parse(time.DateOnly, date); err == nil {
			*id = identityOn(date, id.settings)
		}
	}
	same := string(rec.job) == id.hashIn(rec.version)
	id.fixed = id.fixed || same
	return same
}

// takeOtherFormat1 expects a setting's OtherFormat1 from now on, if that is the stored value.
func (id *identity) takeOtherFormat1(stored map[string]string) {
	for i, s := range id.settings {
		if s.OtherFormat1 != "" && stored[s.Name] == s.OtherFormat1 {
			settings := slices.Clone(id.settings)
			settings[i].Format1 = s.OtherFormat1
			*id = identityOn(id.date, settings)
		}
	}
}

// stamp puts a dated job's date beside the url and body of a request.
func (id *identity) stamp(payload []byte) []byte {
	if id.date == "" {
		return payload
	}
	return runner.WithDate(payload, id.date)
}

var settingEscaper = strings.NewReplacer("%", "%25", ",", "%2C", "=", "%3D")

// jobHash lists the settings rather than digesting them, so that a refusal can
// name the one that differs from any line of an output.
func jobHash(job []Setting) string {
	pairs := make([]string, len(job))
	for i, s := range job {
		pairs[i] = settingEscaper.Replace(s.Name) + "=" + settingEscaper.Replace(s.Value)
	}
	slices.Sort(pairs)
	return strings.ToValidUTF8(strings.Join(pairs, ","), "?")
}

// jobDifference words how the job_hash now differs from the job_hash was.
func jobDifference(was, now string) string {
	before, after := splitJob(was), splitJob(now)
	names := maps.Clone(before)
	maps.Copy(names, after)
	show := func(job map[string]string, name string) string {
		if value, ok := job[name]; ok {
			return excerpt.Quote(value)
		}
		return "unset"
	}
	var changes []string
	for _, name := range slices.Sorted(maps.Keys(names)) {
		if old, next := show(before, name), show(after, name); old != next {
			changes = append(changes, fmt.Sprintf("%s was %s and is now %s", strings.Trim(excerpt.Quote(name), `"`), old, next))
		}
	}
	if len(changes) == 0 {
		return fmt.Sprintf("job_hash was %s and is now %s", excerpt.Quote(was), excerpt.Quote(now))
	}
	return strings.Join(changes, ", ")
}

func splitJob(hash string) map[string]string {
	job := map[string]string{}
	for pair := range strings.SplitSeq(hash, ",") {
		if name, value, ok := strings.Cut(pair, "="); ok {
			job[name] = value
		}
	}
	return job
}
