package jinja

type forAction struct {
	block
	target    *target
	variable  *variable // loop
	items     expr
	recursive bool
	otherwise block

	// The loop's if, which has a scope of its own.
	test       expr
	testScope  *scope
	testTarget *target
}

func (a *forAction) run(r *renderer, outer *frame) flow {
	return a.runOver(r, outer, r.eval(a.items, outer), 0)
}

func (a *forAction) runOver(r *renderer, outer *frame, items Value, depth int) flow {
	r.spend(stepsPerObject)
	l := &loop{action: a, outer: outer, source: r.iterate(items), size: -1, index: -1, depth: depth}
	if a.test != nil {
		l.source = a.filter(r, outer, l.source)
	} else if _, lazy := items.(*generator); !lazy {
		l.size = r.length(items)
	}
	f := r.newFrame(a.scope, outer)
	line := r.line
	completed := false // as in Jinja2, else runs unless some turn reaches the body's end
	for l.advance() {
		r.reset(f)
		f.set(a.variable, l)
		a.target.assign(r, f, l.current)
		exit := r.run(a.body, f)
		if exit == breakLoop {
			break
		}
		completed = completed || exit == proceed
		r.line = line
	}
	f.end()
	*l = loop{}
	if !completed && a.otherwise.scope != nil {
		return a.otherwise.run(r, outer)
	}
	return proceed
}

// filter tests each item only when it is needed, so the test sees what the body did to a namespace.
func (a *forAction) filter(r *renderer, outer *frame, source iterator) iterator {
	f := r.newFrame(a.testScope, outer)
	return func() (Value, bool) {
		for item := range source.all {
			a.testTarget.assign(r, f, item)
			r.descend()
			keep := truth(r.eval(a.test, f))
			r.ascend()
			if keep {
				return a.testTarget.read(r, f), true
			}
		}
		return nil, false
	}
}

// A loop is the value of the variable of that name. It is zero once the loop has ended.
type loop struct {
	action            *forAction
	outer             *frame
	source            iterator
	ahead             []Value // taken from source, but not yet reached
	previous, current Value
	changedFrom       Value
	index, depth      int
	size              int // or -1 until it is known
}

func (l *loop) advance() bool {
	var item Value
	if len(l.ahead) > 0 {
		item, l.ahead = l.ahead[0], l.ahead[1:]
	} else if next, ok := l.source(); ok {
		item = next
	} else {
		return false
	}
	l.index++
	l.previous, l.current = l.current, item
	return true
}

// peek reports whether an item follows, and if so leaves it in ahead.
func (l *loop) peek() bool {
	if len(l.ahead) == 0 {
		if item, ok := l.source(); ok {
			l.ahead = append(l.ahead, item)
		}
	}
	return len(l.ahead) > 0
}

func (l *loop) length(r *renderer) int {
	if l.size < 0 {
		for item := range l.source.all {
			l.ahead = r.push(l.ahead, item)
		}
		l.size = l.index + 1 + len(l.ahead)
	}
	return l.size
}

func (l *loop) checkRunning() {
	if l.action == nil {
		panic(unsupported("using a loop after it has ended"))
	}
}

func (l *loop) attribute(r *renderer, name string) Value {
	l.checkRunning()
	switch name {
	case "index0":
		return l.index
	case "index":
		return l.index + 1
	case "revindex0":
		return l.length(r) - l.index - 1
	case "revindex":
		return l.length(r) - l.index
	case "first":
		return l.index == 0
	case "last":
		if l.size >= 0 {
			return l.index+1 == l.size
		}
		return !l.peek()
	case "length":
		return l.length(r)
	case "depth0":
		return l.depth
	case "depth":
		return l.depth + 1
	case "previtem":
		if l.index > 0 {
			return l.previous
		}
	case "nextitem":
		if l.peek() {
			return l.ahead[0]
		}
	case "cycle":
		return &method{name, l, loopCycle}
	case "changed":
		return &method{name, l, loopChanged}
	}
	return undefined{name: name}
}

func loopCycle(_ *renderer, v Value, a arguments) Value {
	l := v.(*loop)
	l.checkRunning()
	if len(a.list) == 0 || a.named != nil {
		panic(errorf("loop.cycle needs values without names"))
	}
	return a.list[l.index%len(a.list)]
}

func loopChanged(r *renderer, v Value, a arguments) Value {
	l := v.(*loop)
	l.checkRunning()
	if a.named != nil {
		panic(errorf("loop.changed needs values without names"))
	}
	r.allocate(len(a.list), itemBytes)
	now := tuple{items: a.list}
	if r.equal(l.changedFrom, now) {
		return false
	}
	l.changedFrom = now
	return true
}

// recurse serves loop(items).
func (l *loop) recurse(r *renderer, a arguments) Value {
	l.checkRunning()
	if !l.action.recursive {
		panic(errorf("a loop must be marked recursive to be called"))
	}
	items := a.bind(parameter{"iterable", required})[0]
	r.descend()
	defer r.ascend()
	return r.capture(func() { l.action.runOver(r, l.outer, items, l.depth+1) })
}
