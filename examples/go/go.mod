module workcell

go 1.19
